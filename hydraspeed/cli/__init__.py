"""Arguments, exit statuses and everything that touches Hydra."""
