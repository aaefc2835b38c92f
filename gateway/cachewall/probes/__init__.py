"""The gateway's own checks of its upstreams.

There are four probes. Each has a module that sends requests and judges the replies, and one that stores the result:

    proof         proof_probe, proof_trials, specimens    proof_runner (and proof_planner, for which are due)
    canary        canary_probe                            fault_runner
    boundary      boundary_probe                          fault_runner
    calibration   calibration                             calibrator

`prober` puts them together. `scheduler` runs them in the background, and `on_demand` runs them all at once.
"""
