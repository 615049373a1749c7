"""What every check reports: findings, the status that they add up to, results and their text."""
