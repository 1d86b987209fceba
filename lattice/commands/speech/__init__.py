"""What `lattice align` and `lattice transcribe` share: audio, models, text and formats."""
