"""What passes may know of where a graph will run."""
