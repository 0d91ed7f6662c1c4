"""What the rules share: the facts of a run, the searches through them, and evidence queries."""
