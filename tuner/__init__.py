"""spectune. Its one public Python name is `tuner.capture.Middleware`."""
