package edu.anu.spice;

import static edu.anu.spice.Grammar.IMPOSSIBLE;

import edu.stanford.nlp.ling.CoreLabel;
import edu.stanford.nlp.ling.HasTag;
import edu.stanford.nlp.parser.lexparser.BinaryRule;
import edu.stanford.nlp.parser.lexparser.UnaryRule;
import edu.stanford.nlp.trees.LabeledScoredTreeFactory;
import edu.stanford.nlp.trees.Tree;
import edu.stanford.nlp.trees.TreeFactory;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.List;

/**
 * An exhaustive Viterbi (CKY) parser that finds the tree that CoreNLP's finds.
 *
 * <p>Nothing is pruned. Sums keep CoreNLP's precision and order (rule, left child, right child), and ties
 * fall the same way. It is faster because each span's scores are laid out in the order of the rules, once as
 * a left child and once as a right one. A split is then a sum and a maximum of arrays, which the JVM does with
 * vector instructions. One thread uses a chart at a time.
 */
final class Chart {
    private static final TreeFactory TREES = new LabeledScoredTreeFactory();

    /** The best log probabilities over one span. */
    private final class Cell {
        final float[] byState = new float[grammar.stateCount];
        /** For each rule without tags, its score plus its left child's. */
        final float[] asLeft = new float[frugal ? 0 : ruleCount];
    }

    private final Grammar grammar;
    private final boolean frugal;
    private final int ruleCount;
    private final List<Cell> cells = new ArrayList<>();
    /** By start, for the spans with the end being filled: the score of each rule's right child. */
    private final List<float[]> asRight = new ArrayList<>();
    private final float[] bestByRule;
    private final float[] layer;
    private List<CoreLabel> words;

    /** A frugal chart finds the same trees without the layouts: in a third of the memory, and slowly. */
    Chart(Grammar grammar, boolean frugal) {
        this.grammar = grammar;
        this.frugal = frugal;
        ruleCount = grammar.withoutTags.scores.length;
        bestByRule = new float[ruleCount];
        layer = new float[grammar.layerSizes[0]];
    }

    static long bytesFor(int wordCount, Grammar grammar) {
        long floats = grammar.stateCount + grammar.withoutTags.scores.length;
        return wordCount * (wordCount + 1) / 2 * floats * Float.BYTES;
    }

    /**
     * The best binarized tree over words that end with the boundary symbol, or null if there is none.
     *
     * <p>Where the words' own tags give no tree, CoreNLP tries again with any tag for any word. Without
     * {@code mayRetry}, that is an error.
     */
    Tree parse(List<CoreLabel> sentence, boolean mayRetry) {
        words = sentence;
        while (cells.size() < words.size() * (words.size() + 1) / 2) {
            cells.add(new Cell());
        }
        while (asRight.size() < words.size()) {
            asRight.add(new float[ruleCount]);
        }
        boolean found = fill(false);
        if (!found && !mayRetry) {
            throw new IllegalStateException("no parse");
        }
        return found || fill(true) ? bestTree(grammar.goal, 0, words.size()) : null;
    }

    private Cell cell(int start, int end) {
        return cells.get(end * (end - 1) / 2 + start);
    }

    private boolean fill(boolean lenient) {
        int length = words.size();
        for (int end = 1; end <= length; end++) {
            for (int start = end - 1; start >= 0; start--) {
                float[] best = cell(start, end).byState;
                Arrays.fill(best, IMPOSSIBLE);
                if (start == end - 1) {
                    setTags(best, grammar.tagScores(words.get(start).word(), start, lenient));
                } else if (end < length) {
                    combine(start, start + 1, end, best);
                } else if (start == 0) { // Only the root takes in the boundary, and as a child of its own.
                    combine(start, end - 1, end, best);
                } else {
                    continue;
                }
                applyUnaries(best);
                if (end < length - 1 || start == 0) {
                    layOutLeft(best, cell(start, end).asLeft);
                }
                if (start > 0) {
                    layOutRight(best, asRight.get(start));
                }
            }
        }
        return cell(0, length).byState[grammar.goal] > IMPOSSIBLE;
    }

    private void setTags(float[] best, float[] tagScores) {
        for (int i = 0; i < tagScores.length; i++) {
            best[grammar.tags[i]] = tagScores[i];
        }
    }

    private void combine(int start, int firstSplit, int end, float[] best) {
        if (frugal) {
            for (int split = firstSplit; split < end; split++) {
                apply(grammar.withoutTags, cell(start, split).byState, cell(split, end).byState, best);
            }
        } else {
            Arrays.fill(bestByRule, IMPOSSIBLE);
            for (int split = firstSplit; split < end; split++) {
                raiseToSums(bestByRule, cell(start, split).asLeft, asRight.get(split));
            }
            setParents(best);
        }
        // A tag spans one word, so its rules fit only the first split or the last.
        applyTagRules(grammar.byLeftTag, cell(start, start + 1).byState, true, cell(start + 1, end).byState, best);
        applyTagRules(grammar.byRightTag, cell(end - 1, end).byState, false, cell(start, end - 1).byState, best);
    }

    private static void raiseToSums(float[] best, float[] left, float[] right) {
        for (int i = 0; i < best.length; i++) {
            best[i] = Math.max(best[i], left[i] + right[i]);
        }
    }

    private void setParents(float[] best) {
        int[] sizes = grammar.layerSizes;
        for (int depth = 1, from = sizes[0]; depth < sizes.length; from += sizes[depth++]) {
            // The JVM uses vector instructions only where arrays share their index.
            System.arraycopy(bestByRule, from, layer, 0, sizes[depth]);
            raiseTo(bestByRule, layer, sizes[depth]);
        }
        int[] parents = grammar.withoutTags.parents;
        for (int i = 0; i < sizes[0]; i++) {
            best[parents[i]] = bestByRule[i];
        }
    }

    private static void raiseTo(float[] best, float[] scores, int count) {
        for (int i = 0; i < count; i++) {
            best[i] = Math.max(best[i], scores[i]);
        }
    }

    private void applyTagRules(Grammar.Binaries[] byTag, float[] word, boolean wordIsLeft, float[] rest, float[] best) {
        for (int i = 0; i < byTag.length; i++) {
            if (word[grammar.tags[i]] > IMPOSSIBLE) {
                apply(byTag[i], wordIsLeft ? word : rest, wordIsLeft ? rest : word, best);
            }
        }
    }

    private static void apply(Grammar.Binaries rules, float[] left, float[] right, float[] best) {
        for (int i = 0; i < rules.scores.length; i++) {
            raise(best, rules.parents[i], rules.scores[i] + left[rules.lefts[i]] + right[rules.rights[i]]);
        }
    }

    private void applyUnaries(float[] best) {
        for (Grammar.Unaries rules : grammar.unaries) {
            float score = best[rules.child];
            for (int i = 0; score > IMPOSSIBLE && i < rules.scores.length; i++) {
                raise(best, rules.parents[i], score + rules.scores[i]);
            }
        }
    }

    private static void raise(float[] best, int state, float score) {
        if (score > best[state]) {
            best[state] = score;
        }
    }

    private void layOutLeft(float[] byState, float[] byRule) {
        int[] lefts = grammar.withoutTags.lefts;
        float[] scores = grammar.withoutTags.scores;
        for (int i = 0; i < byRule.length; i++) {
            byRule[i] = scores[i] + byState[lefts[i]];
        }
    }

    private void layOutRight(float[] byState, float[] byRule) {
        int[] rights = grammar.withoutTags.rights;
        for (int i = 0; i < byRule.length; i++) {
            byRule[i] = byState[rights[i]];
        }
    }

    /** Of equal derivations the first wins: by split, then by rule, with unary rules last. */
    private Tree bestTree(int state, int start, int end) {
        String name = grammar.model.stateIndex.get(state);
        if (end == start + 1 && grammar.isTag(state)) {
            Tree tagged = TREES.newTreeNode(name, Arrays.asList(TREES.newLeaf(words.get(start))));
            ((HasTag) tagged.label()).setTag(name);
            return tagged;
        }
        double best = IMPOSSIBLE;
        BinaryRule binary = null;
        int bestSplit = 0;
        for (int split = start + 1; split < end; split++) {
            float[] left = cell(start, split).byState;
            float[] right = cell(split, end).byState;
            for (BinaryRule rule : grammar.model.bg.ruleListByParent(state)) {
                double total = (double) rule.score + left[rule.leftChild] + right[rule.rightChild];
                if (total > best) {
                    best = total;
                    binary = rule;
                    bestSplit = split;
                }
            }
        }
        UnaryRule unary = null;
        for (UnaryRule rule : grammar.model.ug.rulesByParent(state)) {
            double total = (double) rule.score + cell(start, end).byState[rule.child];
            if (total > best) {
                best = total;
                unary = rule;
            }
        }
        List<Tree> children = new ArrayList<>();
        if (unary != null) {
            children.add(bestTree(unary.child, start, end));
        } else {
            children.add(bestTree(binary.leftChild, start, bestSplit));
            children.add(bestTree(binary.rightChild, bestSplit, end));
        }
        return TREES.newTreeNode(name, children);
    }
}
