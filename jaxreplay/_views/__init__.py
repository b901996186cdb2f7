"""Views choose what is read around a drawn step. They never see priorities."""
