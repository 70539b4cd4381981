"""Records what a live model does to q and k. `record.record_model` is the way in."""
