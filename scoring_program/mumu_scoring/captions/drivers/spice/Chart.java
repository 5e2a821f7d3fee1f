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
 * <p>Nothing is pruned. Sums keep CoreNLP's precision and order, and ties fall the same way. It is faster
 * because it visits only the rules of the anchors that a span has, and keeps its memory between sentences.
 * One thread uses a chart at a time.
 */
final class Chart {
    private static final TreeFactory TREES = new LabeledScoredTreeFactory();

    /** The best log probability of each state over one span, and the anchors that have one. */
    private final class Cell {
        final float[] scores = new float[grammar.stateCount];
        final int[] anchors = new int[grammar.anchors.length];
        int anchorCount;
    }

    private final Grammar grammar;
    private final List<Cell> cells = new ArrayList<>();
    private List<CoreLabel> words;

    Chart(Grammar grammar) {
        this.grammar = grammar;
    }

    static long bytesFor(int wordCount, Grammar grammar) {
        return (long) wordCount * (wordCount + 1) / 2 * (grammar.stateCount + grammar.anchors.length) * Float.BYTES;
    }

    /** The best binarized tree over words that end with the boundary symbol, or null if there is none. */
    Tree parse(List<CoreLabel> sentence) {
        words = sentence;
        while (cells.size() < words.size() * (words.size() + 1) / 2) {
            cells.add(new Cell());
        }
        return fill(false) || fill(true) ? bestTree(grammar.goal, 0, words.size()) : null;
    }

    private Cell cell(int start, int end) {
        return cells.get(end * (end - 1) / 2 + start);
    }

    private boolean fill(boolean lenient) {
        for (int end = 1; end <= words.size(); end++) {
            for (int start = end - 1; start >= 0; start--) {
                Cell cell = cell(start, end);
                Arrays.fill(cell.scores, IMPOSSIBLE);
                if (start == end - 1) {
                    addTags(cell, grammar.tagScores(words.get(start).word(), start, lenient));
                } else if (end < words.size() || start == 0) { // Only the root takes in the boundary.
                    for (int split = start + 1; split < end; split++) {
                        combine(cell(start, split), cell(split, end), cell.scores);
                    }
                }
                close(cell);
            }
        }
        return cell(0, words.size()).scores[grammar.goal] > IMPOSSIBLE;
    }

    private void addTags(Cell cell, float[] tagScores) {
        for (int i = 0; i < tagScores.length; i++) {
            cell.scores[grammar.tags[i]] = tagScores[i];
        }
    }

    private void combine(Cell left, Cell right, float[] best) {
        for (int i = 0; i < left.anchorCount; i++) {
            int anchor = left.anchors[i];
            applyLeft(grammar.byLeftAnchor[anchor], left.scores[anchor], right.scores, best);
        }
        for (int i = 0; i < right.anchorCount; i++) {
            int anchor = right.anchors[i];
            applyRight(grammar.byRightAnchor[anchor], left.scores, right.scores[anchor], best);
        }
    }

    // Floats round, so both of these add in the same order: rule, left child, right child.
    private static void applyLeft(Grammar.Rules rules, float left, float[] right, float[] best) {
        int[] parents = rules.parents;
        int[] siblings = rules.siblings;
        float[] scores = rules.scores;
        for (int i = 0; i < scores.length; i++) {
            float total = scores[i] + left + right[siblings[i]];
            if (total > best[parents[i]]) {
                best[parents[i]] = total;
            }
        }
    }

    private static void applyRight(Grammar.Rules rules, float[] left, float right, float[] best) {
        int[] parents = rules.parents;
        int[] siblings = rules.siblings;
        float[] scores = rules.scores;
        for (int i = 0; i < scores.length; i++) {
            float total = scores[i] + left[siblings[i]] + right;
            if (total > best[parents[i]]) {
                best[parents[i]] = total;
            }
        }
    }

    /** Applies the unary rules, and lists the anchors. */
    private void close(Cell cell) {
        float[] best = cell.scores;
        for (int child : grammar.unaryChildren) {
            float score = best[child];
            if (score > IMPOSSIBLE) {
                Grammar.Rules rules = grammar.byUnaryChild[child];
                for (int i = 0; i < rules.scores.length; i++) {
                    float total = score + rules.scores[i];
                    if (total > best[rules.parents[i]]) {
                        best[rules.parents[i]] = total;
                    }
                }
            }
        }
        cell.anchorCount = 0;
        for (int anchor : grammar.anchors) {
            if (best[anchor] > IMPOSSIBLE) {
                cell.anchors[cell.anchorCount++] = anchor;
            }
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
            float[] left = cell(start, split).scores;
            float[] right = cell(split, end).scores;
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
            double total = (double) rule.score + cell(start, end).scores[rule.child];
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
