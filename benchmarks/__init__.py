"""What bagtag costs, beside its peers. `docs/performance.md` has the method."""
