"""What each array library needs. No library is imported before its user has imported it."""
