"""One way to run a case on any back end and judge its result."""
