"""Looking at what a model predicts, scoring it and comparing models. torch is imported only to predict."""
