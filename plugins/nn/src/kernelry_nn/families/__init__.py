"""The families of decoders: what their files call each setting and each tensor."""
