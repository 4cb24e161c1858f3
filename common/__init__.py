"""What two or more roles use."""
