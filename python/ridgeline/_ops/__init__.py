"""The public operations: a typed signature for each schema, and the dispatch that they share."""
