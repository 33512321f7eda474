"""Window attention, its cache, and latent attention on top of both."""
