"""spectune. Its public interface is the command line and the formats in docs/; no Python name is public."""
