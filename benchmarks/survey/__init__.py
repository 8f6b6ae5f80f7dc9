"""Public architectures in a quarter of eager torch's working memory."""
