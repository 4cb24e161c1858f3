"""From a prompt to its last token: attempts, failover, and tokens turned into text."""
