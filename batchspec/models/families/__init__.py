"""The families of the fused path. Each module defines a `FAMILY`, and is found by being here."""
