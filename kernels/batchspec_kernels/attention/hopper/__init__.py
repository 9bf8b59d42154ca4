"""Tall attention tiles on Hopper, as a warp-specialized kernel in Gluon."""
