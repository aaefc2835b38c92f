"""The `cachewall` command. `main` has the options, and each other module does the work of a command."""
