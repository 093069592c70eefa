"""`oop.minimize`: the smallest input on which a pipeline fails."""
