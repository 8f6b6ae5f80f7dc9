"""What a graph will cost, from its shapes alone: storage, memory and work."""
