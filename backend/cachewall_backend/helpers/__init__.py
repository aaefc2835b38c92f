"""Helper processes, which do the work whose cost a request's sender controls, within budgets of CPU time and memory.

A thread cannot be stopped inside a native call, nor be held to an amount of memory. A process can.
"""
