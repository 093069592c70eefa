"""The driver's side of an action: collects task reports and enforces the policy."""
