"""From failing examples to findings: shrunk, merged, explained and saved."""
