# Word vectors in sparse embeddings, with the two losses `positive` and `negative`.
_target_: hydraspeed.tasks.word2vec.Word2Vec
path: null  # a text file; null: the documentation that Python itself ships
width: 64  # size of a word's vector
window: 2  # neighbours on each side that count as context
negatives: 5  # noise words for each centre word
val_fraction: 0.1  # the end of the text that is kept for validation
