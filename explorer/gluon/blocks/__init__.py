"""Block, HybridBlock and SymbolBlock, and casting them to a Plan."""
