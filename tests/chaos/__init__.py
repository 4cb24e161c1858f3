"""Real processes on three simulated hosts, under load and faults. Every answer is compared."""
