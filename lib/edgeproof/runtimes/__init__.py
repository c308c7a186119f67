"""The runtimes, as they are driven inside the runner's child process, and their logs."""
