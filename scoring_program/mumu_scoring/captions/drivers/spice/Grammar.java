package edu.anu.spice;

import edu.stanford.nlp.parser.lexparser.BinaryRule;
import edu.stanford.nlp.parser.lexparser.IntTaggedWord;
import edu.stanford.nlp.parser.lexparser.LexicalizedParser;
import edu.stanford.nlp.parser.lexparser.Lexicon;
import edu.stanford.nlp.parser.lexparser.UnaryRule;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.Comparator;
import java.util.Iterator;
import java.util.LinkedHashMap;
import java.util.List;
import java.util.Map;
import java.util.stream.Collectors;
import java.util.stream.IntStream;

/** CoreNLP's English grammar in flat arrays. A state is a tag, a phrase, or a part of a binarized phrase. */
final class Grammar {
    static final float IMPOSSIBLE = Float.NEGATIVE_INFINITY;
    private static final float LAST_RESORT_TAG = -1000f;
    private static final int WORDS_REMEMBERED = 20_000;

    /** Binary rules as columns. */
    static final class Binaries {
        final int[] parents;
        final int[] lefts;
        final int[] rights;
        final float[] scores;

        Binaries(List<BinaryRule> found) {
            BinaryRule[] rules = found.toArray(new BinaryRule[0]);
            parents = Arrays.stream(rules).mapToInt(rule -> rule.parent).toArray();
            lefts = Arrays.stream(rules).mapToInt(rule -> rule.leftChild).toArray();
            rights = Arrays.stream(rules).mapToInt(rule -> rule.rightChild).toArray();
            scores = new float[rules.length];
            for (int i = 0; i < rules.length; i++) {
                scores[i] = rules[i].score;
            }
        }
    }

    /** The chains of unary rules above one child, as columns. */
    static final class Unaries {
        final int child;
        final int[] parents;
        final float[] scores;

        Unaries(int child, UnaryRule[] closed) {
            this.child = child;
            UnaryRule[] rules = Arrays.stream(closed).filter(rule -> rule.parent != child).toArray(UnaryRule[]::new);
            parents = Arrays.stream(rules).mapToInt(rule -> rule.parent).toArray();
            scores = new float[rules.length];
            for (int i = 0; i < rules.length; i++) {
                scores[i] = rules[i].score;
            }
        }
    }

    final LexicalizedParser model;
    final int stateCount;
    final int goal;
    final int[] tags;
    /**
     * In layers: each parent's first rule, then the second rule of each parent that has one, and so on.
     * Parents with more rules come first, so a position means the same parent in every layer.
     */
    final Binaries withoutTags;
    final int[] layerSizes;
    /** In the order of {@link #tags}. */
    final Binaries[] byLeftTag;
    final Binaries[] byRightTag;
    /** In the order of the children. */
    final Unaries[] unaries;

    @SuppressWarnings("serial")
    private final Map<String, float[]> tagScores = new LinkedHashMap<>(16, 0.75f, true) {
        @Override
        protected boolean removeEldestEntry(Map.Entry<String, float[]> eldest) {
            return size() > WORDS_REMEMBERED;
        }
    };

    Grammar(LexicalizedParser model) {
        this.model = model;
        stateCount = model.stateIndex.size();
        goal = model.stateIndex.indexOf(model.treebankLanguagePack().startSymbol());
        tags = IntStream.range(0, stateCount).filter(this::isTag).toArray();
        List<List<BinaryRule>> layers = layersWithoutTags();
        withoutTags = new Binaries(layers.stream().flatMap(List::stream).collect(Collectors.toList()));
        layerSizes = layers.stream().mapToInt(List::size).toArray();
        byLeftTag = Arrays.stream(tags)
            .mapToObj(tag -> new Binaries(model.bg.ruleListByLeftChild(tag))).toArray(Binaries[]::new);
        byRightTag = Arrays.stream(tags)
            .mapToObj(tag -> new Binaries(model.bg.ruleListByRightChild(tag))).toArray(Binaries[]::new);
        unaries = IntStream.range(0, stateCount)
            .mapToObj(child -> new Unaries(child, model.ug.closedRulesByChild(child)))
            .filter(rules -> rules.parents.length > 0).toArray(Unaries[]::new);
    }

    boolean isTag(int state) {
        return model.tagIndex.contains(model.stateIndex.get(state));
    }

    private List<List<BinaryRule>> layersWithoutTags() {
        List<List<BinaryRule>> byParent = new ArrayList<>();
        for (int parent = 0; parent < stateCount; parent++) {
            byParent.add(new ArrayList<>(model.bg.ruleListByParent(parent)));
            byParent.get(parent).removeIf(rule -> isTag(rule.leftChild) || isTag(rule.rightChild));
        }
        byParent.sort(Comparator.comparingInt(rules -> -rules.size()));
        List<List<BinaryRule>> layers = new ArrayList<>();
        for (List<BinaryRule> rules : byParent) {
            for (int depth = 0; depth < rules.size(); depth++) {
                if (depth == layers.size()) {
                    layers.add(new ArrayList<>());
                }
                layers.get(depth).add(rules.get(depth));
            }
        }
        return layers;
    }

    /**
     * A word's score under each of {@link #tags}. A lenient look-up, for a sentence that has no parse
     * otherwise, allows every tag. The lexicon changes itself as it meets words, hence the lock.
     */
    synchronized float[] tagScores(String word, int position, boolean lenient) {
        // The lexicon asks of a position only whether it opens the sentence.
        String key = (lenient ? "L" : "S") + Math.min(position, 1) + word;
        return tagScores.computeIfAbsent(key, unused -> lookUp(word, position, lenient));
    }

    private float[] lookUp(String word, int position, boolean lenient) {
        int known = model.wordIndex.indexOf(word);
        int number = known >= 0 ? known : Integer.MAX_VALUE;
        boolean isBoundary = word.equals(Lexicon.BOUNDARY);
        float[] scores = new float[tags.length];
        Arrays.fill(scores, IMPOSSIBLE);
        boolean tagged = false;
        if (!lenient || isBoundary) {
            for (Iterator<IntTaggedWord> all = model.lex.ruleIteratorByWord(number, position, null); all.hasNext(); ) {
                IntTaggedWord tagging = all.next();
                String tag = model.tagIndex.get(tagging.tag);
                if (!isBoundary || tag.equals(Lexicon.BOUNDARY_TAG)) {
                    float score = model.lex.score(tagging, position, word, null);
                    scores[Arrays.binarySearch(tags, model.stateIndex.indexOf(tag))] = score;
                    tagged |= score > IMPOSSIBLE;
                }
            }
        }
        for (int i = 0; !tagged && i < tags.length; i++) {
            int tag = model.tagIndex.indexOf(model.stateIndex.get(tags[i]));
            float score = model.lex.score(new IntTaggedWord(number, tag), position, word, null);
            scores[i] = lenient ? Math.max(score, LAST_RESORT_TAG) : score;
        }
        return scores;
    }
}
