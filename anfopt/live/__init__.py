"""Live streams: a model that was written for a whole recording, run on chunks as they come."""
