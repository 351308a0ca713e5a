"""New inputs for a trained model: files, texts, arrays and DataFrames."""
