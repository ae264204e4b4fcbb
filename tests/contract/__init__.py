"""What the public functions promise, on every backend, judged by float64."""
