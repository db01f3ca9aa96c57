"""Speed and memory targets, as ratios measured side by side. docs/performance.md holds the results."""
