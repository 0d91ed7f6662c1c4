"""Records a training process. It stores facts, judges nothing and never imports the analyzer."""
