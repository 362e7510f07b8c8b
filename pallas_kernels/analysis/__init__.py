"""Tools that read a traced function: one jaxpr walker, and what stands on it."""
