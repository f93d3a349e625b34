"""One module for each kind of channel, or provider. Each names its adapter `adapter`."""
