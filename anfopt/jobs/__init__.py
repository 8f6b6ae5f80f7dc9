"""`anfopt.run`: a model between the user's data and the outputs that they ask for."""
