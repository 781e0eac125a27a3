"""What every API shares: access, running choices on the ensemble, and replying."""
