"""Finding passes and plugins, running them, and building a module from the result."""
