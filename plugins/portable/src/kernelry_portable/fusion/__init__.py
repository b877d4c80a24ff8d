"""Compiles what `kr.jit` recorded: passes are joined, memory is planned, launches are bound."""
