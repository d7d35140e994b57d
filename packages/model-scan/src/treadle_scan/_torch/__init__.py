"""The front end for PyTorch. Nothing imports it until a scan is given a tensor."""
