package edu.anu.spice;

import edu.cmu.meteor.aligner.SynonymDictionary;
import edu.stanford.nlp.graph.DirectedMultiGraph;
import edu.stanford.nlp.util.MapFactory;
import java.lang.reflect.Field;
import java.util.ArrayList;
import java.util.LinkedHashSet;
import java.util.List;

/**
 * SPICE's scene graph, with its nodes and attributes kept in the order of their arrival.
 *
 * <p>A word may be a synonym of two others. The original merges it with whichever its hash tables give first,
 * and their order depends on all that the process did before. Here it is the earlier word, every time.
 */
@SuppressWarnings("serial")
final class OrderedSceneGraph extends SceneGraph {
    OrderedSceneGraph(SynonymDictionary synonyms, List<? extends List<String>> tuples) throws ReflectiveOperationException {
        super(synonyms, true);
        Field field = SceneGraph.class.getDeclaredField("graph");
        field.setAccessible(true);
        field.set(this, new DirectedMultiGraph<>(MapFactory.linkedHashMapFactory(), MapFactory.linkedHashMapFactory()));
        for (List<String> tuple : tuples) {
            addTuple(new ArrayList<>(tuple));
        }
    }

    @Override
    protected SceneGraphNode getOrAddNode(SemanticConcept concept) {
        SceneGraphNode node = super.getOrAddNode(concept);
        if (node.attributes.isEmpty()) {
            node.attributes = new LinkedHashSet<>();
        }
        return node;
    }
}
