"""The inference engine: admission, scheduling, the step loop and sampling."""
