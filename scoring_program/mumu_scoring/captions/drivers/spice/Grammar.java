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
import java.util.stream.IntStream;

/**
 * CoreNLP's English grammar in flat arrays.
 *
 * <p>Nine in ten of its states are partial phrases, left by binarization. The rest, tags and whole phrases,
 * are called anchors here. Every binary rule has an anchor as a child and is filed under it.
 */
final class Grammar {
    static final float IMPOSSIBLE = Float.NEGATIVE_INFINITY;
    private static final float LAST_RESORT_TAG = -1000f;
    private static final int WORDS_REMEMBERED = 20_000;

    /** Rules that share one child. Unary rules have no siblings. */
    static final class Rules {
        final int[] parents;
        final int[] siblings;
        final float[] scores;

        Rules(int count) {
            parents = new int[count];
            siblings = new int[count];
            scores = new float[count];
        }
    }

    final LexicalizedParser model;
    final int stateCount;
    final int goal;
    final int[] tags;
    final int[] anchors;
    final int[] unaryChildren;
    final Rules[] byLeftAnchor;
    final Rules[] byRightAnchor;
    final Rules[] byUnaryChild;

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
        anchors = IntStream.range(0, stateCount).filter(this::isAnchor).toArray();
        byLeftAnchor = new Rules[stateCount];
        byRightAnchor = new Rules[stateCount];
        for (int anchor : anchors) {
            List<BinaryRule> onLeft = new ArrayList<>(model.bg.ruleListByLeftChild(anchor));
            onLeft.removeIf(rule -> isAnchor(rule.rightChild));
            byLeftAnchor[anchor] = binaryRules(onLeft, true);
            byRightAnchor[anchor] = binaryRules(new ArrayList<>(model.bg.ruleListByRightChild(anchor)), false);
        }
        byUnaryChild = IntStream.range(0, stateCount).mapToObj(this::unaryRules).toArray(Rules[]::new);
        unaryChildren = IntStream.range(0, stateCount).filter(at -> byUnaryChild[at].scores.length > 0).toArray();
    }

    boolean isTag(int state) {
        return model.tagIndex.contains(model.stateIndex.get(state));
    }

    private boolean isAnchor(int state) {
        return !model.stateIndex.get(state).startsWith("@");
    }

    private static Rules binaryRules(List<BinaryRule> found, boolean anchorIsLeft) {
        found.sort(Comparator.comparingInt(rule -> anchorIsLeft ? rule.rightChild : rule.leftChild));
        Rules rules = new Rules(found.size());
        for (int i = 0; i < found.size(); i++) {
            BinaryRule rule = found.get(i);
            rules.parents[i] = rule.parent;
            rules.siblings[i] = anchorIsLeft ? rule.rightChild : rule.leftChild;
            rules.scores[i] = rule.score;
        }
        return rules;
    }

    private Rules unaryRules(int child) {
        List<UnaryRule> found = new ArrayList<>(Arrays.asList(model.ug.closedRulesByChild(child)));
        found.removeIf(rule -> rule.parent == child);
        Rules rules = new Rules(found.size());
        for (int i = 0; i < found.size(); i++) {
            rules.parents[i] = found.get(i).parent;
            rules.scores[i] = found.get(i).score;
        }
        return rules;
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
