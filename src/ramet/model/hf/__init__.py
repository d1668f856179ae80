"""Loading, verifying and exporting models in the formats of Hugging Face's transformers and peft.

Start with `load`, which turns a model folder, a peft adapter or a checkpoint into a `LanguageModel`, and with `export`,
which writes a trained model back out. `training_setup` applies the trainer's options to a loaded model.
"""
