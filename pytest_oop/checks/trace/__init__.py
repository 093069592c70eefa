"""`oop.trace`: from output records to their source records."""
