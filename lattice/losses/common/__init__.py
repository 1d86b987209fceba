"""What several losses share: their module, their transcripts and their reduction."""
