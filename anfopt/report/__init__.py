"""What an optimization did: the facts, how they are gathered, and the page that shows them."""
