"""Recording a Block's calls as a symbol, replaying that, and making a Graph of it."""
