"""The engine process: start-up, the step loop and the runner."""
