"""The mutator that searches the latent space of a generator, such as a GAN or a decoder."""
