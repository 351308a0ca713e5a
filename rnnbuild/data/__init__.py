"""Files to records, records to splits, splits to examples, and examples to batches."""
